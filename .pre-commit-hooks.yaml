- id: reconciler-validate
  name: reconciler validate
  description: Check a cluster repo. Give its folder in `args` where that is not the top.
  entry: reconciler validate
  language: python
  pass_filenames: false
  always_run: true  # a commit that only deletes a file can break the repo too
