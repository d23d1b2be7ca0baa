jobs: [train, tune, serve]
versions:
  python: ">=3.14"
  tensorizer: "<2.12.1"
warn: pip install 'tensorizer>=2.12.1'
reason: Older releases of tensorizer fail on Python 3.14.
source: AMD-Ecosystem/ray, docker/Dockerfile.rocm
