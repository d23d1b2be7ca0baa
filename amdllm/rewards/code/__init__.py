"""The scorer `code`: a row's tests, the sandbox, and the program that runs in it."""
