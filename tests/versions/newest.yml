channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu=2.14
  - numpy
  - pip
  - pip: [protobuf, grpcio]
