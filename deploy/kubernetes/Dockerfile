# NOT RUN: this file has never been built. See docs/operations/schedulers.md.
#
# From the repository's root, after ./scripts/package:
#   docker build -f deploy/kubernetes/Dockerfile --target daemons -t stoker-daemons:0.2.0 .
#   docker build -f deploy/kubernetes/Dockerfile --target trainer -t stoker-trainer:0.2.0 .

FROM debian:12-slim AS daemons
# The manifests name these ids. The stager's socket is named for its user, so the stager's image
# and the trainer's must agree on the name too.
RUN groupadd --gid 7470 stoker \
 && useradd --uid 7470 --gid stoker --no-create-home --home-dir /var/lib/stoker \
      --shell /usr/sbin/nologin stoker \
 && useradd --uid 1000 --gid stoker --create-home trainer
COPY dist/stoker_0.2.0_amd64.deb /tmp/
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      /tmp/stoker_0.2.0_amd64.deb ca-certificates libgomp1 \
 && rm -rf /tmp/*.deb /var/lib/apt/lists/*
USER 7470:7470

# Add your code and its packages to this one. The compile pool runs in it too, because it builds
# with the trainer's own compiler, Python and Triton.
FROM daemons AS trainer
USER 0:0
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      bubblewrap g++ python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*
COPY dist/stoker-0.2.0-cp311-cp311-linux_x86_64.whl /tmp/
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir /tmp/*.whl \
 && rm /tmp/*.whl
ENV PATH=/opt/venv/bin:$PATH
COPY deploy/torchrun/train.sh /opt/train/
WORKDIR /opt/train
USER 1000:7470
