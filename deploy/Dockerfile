# Build from the root of the repository: docker build -f deploy/Dockerfile -t pleura .
FROM python:3.11-slim AS build
# Without a GPU, set this to PyTorch's CPU index, and the image is about 4 GB smaller.
ARG TORCH_INDEX=""
RUN python -m venv /opt/pleura
RUN /opt/pleura/bin/pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision
COPY pyproject.toml README.md LICENSE /source/
COPY shared /source/shared
COPY node /source/node
COPY coordinator /source/coordinator
COPY deploy/pleura /source/deploy/pleura
RUN /opt/pleura/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/pleura /opt/pleura
RUN useradd --uid 10001 --no-create-home --home-dir /state pleura \
    && install --directory --owner pleura --mode 700 /state /witness
ENV PATH=/opt/pleura/bin:$PATH XDG_DATA_HOME=/state XDG_CACHE_HOME=/state/cache PLEURA_WITNESS_DIR=/witness
USER 10001
WORKDIR /state
ENTRYPOINT ["pleura"]
CMD ["--help"]
