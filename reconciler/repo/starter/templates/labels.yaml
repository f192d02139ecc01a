# yaml-language-server: $schema=.schemas/labelschema.json
# The labels that pools may set and jobs may ask for, beside detected ones such as gpu-model.
apiVersion: reconciler/v1
kind: LabelSchema
metadata: {name: labels}
spec:
  unknownKeys: error  # a mistyped key fails the pull request
  keys:
    tier: {description: class of machine, schema: {enum: [standard, spot]}}
