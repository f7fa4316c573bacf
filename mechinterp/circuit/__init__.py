"""One number from a teacher-forced pass, and the ways to find what it rests on."""
