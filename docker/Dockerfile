# From the repository's root: docker build -f docker/Dockerfile -t wdsload .
# For a much smaller image without CUDA, set the build argument TORCH_INDEX to PyTorch's CPU index.

FROM python:3.12-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libjpeg62-turbo-dev
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
ARG TORCH_INDEX
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY wdsload wdsload
RUN WDSLOAD_REQUIRE_KERNEL=1 pip install ".[s3,video,hdf5,matlab]"

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends libjpeg62-turbo \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 trainer
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
COPY scripts /app/scripts
COPY docker /app/docker
USER 1000
WORKDIR /home/trainer
RUN python -c "from wdsload import native; assert native.available()"
CMD ["wdsload", "doctor"]
