channels: [conda-forge]
dependencies:
  - python=3.10
  - pytorch-cpu=2.6
  - numpy=1.26
  - pip
  - pip: [protobuf==4.25.*, grpcio==1.49.1]
