"""Reading, checking and writing a cluster repo. Start at `load`.

A load goes through `reading` (files to YAML), `documents` (each on its own), `resolve` (across files) and
`checks` (warnings). `writing` edits a repo, `starter` makes a new one, and `importing` makes one from a cluster.
"""
