"""The networks: maths and nothing else. They import only torch."""
