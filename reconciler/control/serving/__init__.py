"""What `serve` adds to the loop: following a repo, judging each revision, and reporting progress."""
