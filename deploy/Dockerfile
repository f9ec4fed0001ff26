# The server, the console and the numpy examples. Build it from the repository's root:
#     docker build -f deploy/Dockerfile -t stepgate .
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/stepgate && /opt/stepgate/bin/pip install --no-cache-dir '/source[metrics,server]'

FROM python:3.12-slim
COPY --from=build /opt/stepgate /opt/stepgate
COPY examples/linear.py /examples/
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home stepgate && install -d -o stepgate /recordings
ENV PATH=/opt/stepgate/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
EXPOSE 6064
CMD ["stepgate", "serve", "--listen", "0.0.0.0:6064", "--dir", "/recordings"]
