"""What `serve` adds to the control loop: following a repo, checking each revision, and reporting progress."""
