"""All that runs in a program's process. Private to dsh-sched; imports nothing of it, nor of Trio."""
