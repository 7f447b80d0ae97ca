# Gadgetron with the gadget and its chains. Build it from the repository's root.
# For a GPU, set VARIANT=cuda and TORCH_INDEX=https://download.pytorch.org/whl/cu126.
ARG VARIANT=nocuda
ARG GADGETRON_TAG=latest
FROM ghcr.io/gadgetron/gadgetron/ubuntu22.04_rt_${VARIANT}:${GADGETRON_TAG}

ARG TORCH_VERSION=2.11.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --chown=1000 . /opt/zsdugp
# This environment is also Gadgetron's home, so the chains land where it looks for them.
RUN sh /opt/zsdugp/docker/install.sh /opt/conda/envs/gadgetron/bin/python
