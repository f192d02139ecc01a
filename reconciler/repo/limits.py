"""Bounds far above real use, so that a runaway file is quickly refused. The repo's reference lists them."""

FILE_BYTES = 32 << 20
DOCUMENT_CHARACTERS = 2_000_000
NESTING = 64
ALIAS_VALUES_IN_DOCUMENT = 100_000
ALIAS_VALUES_IN_FILE = 1_000_000
CHARACTERS_IN_VALUE = 64  # toward the alias limits, longer text counts as several values
SYNTAX_ERRORS_IN_FILE = 20
FIELD_ERRORS_IN_DOCUMENT = 100

PATTERN_CHARACTERS = 20_000  # with `x{n}` counted n times
IGNORE_LINE_CHARACTERS = 4096
MATCH_SECONDS = 0.25  # of processor time
SLOW_MATCHES_SECONDS = 0.75  # together, in one load
SUBSCHEMAS_IN_REPO = 4_000
ANCESTORS = 64  # through `parent` or `extends`

MATRIX_JOBS = 100_000
MATRIX_JOBS_IN_REPO = 250_000
MATRIX_BYTES = 128 << 20  # the commands and environments of every matrix job together
PARENTS = 1000  # in one `after`
REPLICAS = 1_000_000
ARGUMENT_BYTES = (128 << 10) - 1  # Linux refuses a longer argument or variable

SIMULATED_NODES = 50_000
SIMULATED_GPUS = 400_000
GPUS_IN_NODE = 1024
RESERVATIONS = 200
