"""The one decode loop and the one teacher-forced pass, with their taps and edits."""
