"""The starting model as a teacher: it labels speech once, and training holds the student to its labels."""
