"""The networks: maths and nothing else. torch is the only library that they import."""
