"""``make bench``: dsh-sched and its peers, side by side."""
