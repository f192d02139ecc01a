# yaml-language-server: $schema=../../schemas/labelschema.json
# With unknownKeys: error, a mistyped label or constraint fails the pull request.
apiVersion: reconciler/v1
kind: LabelSchema
metadata: {name: lab}
spec:
  unknownKeys: error
  keys:
    site: {description: machine room}
    gpu-type: {description: GPU family, required: true, schema: {enum: [a100, l4, v100]}}
    fabric: {description: InfiniBand switch}
    network-speed: {type: quantity, unit: gbps}
    spot: {description: may be taken back by its owner, type: boolean}
