# An image for `launch serve`. Build it from the repository's root, as docs/deploy.md shows.
FROM python:3.11-slim AS build
# cuda12, cuda13 or tpu; empty for the CPU.
ARG EXTRA=""
WORKDIR /source
COPY pyproject.toml setup.cfg README.md ./
COPY configs configs
COPY launcher launcher
RUN python -m venv /opt/launch && /opt/launch/bin/pip install --no-cache-dir ".${EXTRA:+[$EXTRA]}"

FROM python:3.11-slim
COPY --from=build /opt/launch /opt/launch
RUN useradd --uid 1000 --create-home launch && install -d -o launch -g launch /cache
USER launch
ENV LAUNCH_CACHE_DIR=/cache/compiled HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# This address needs LAUNCH_API_KEY, or --allow-anyone.
ENTRYPOINT ["/opt/launch/bin/launch", "serve", "--host", "0.0.0.0"]
CMD ["--config", "gpt-neo-125m"]
