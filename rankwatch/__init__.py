"""rankwatch's Python SDK.

These are public: `rankwatch.client`, `rankwatch.anomalies`, `rankwatch.errors` and the protobuf messages in
`rankwatch.v1`. Everything else may change in any release: `rankwatch._internal`, any other name that begins
with an underscore, and the distribution's other packages.
"""
