version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENTS]
  # The folder is the Python package, stepgate_protos; `stepgate` is the worker's.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]
