# Any image with Python 3.11 or later, and its venv module.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE requirements-dev.txt /source/
COPY src /source/src
RUN python -m venv /opt/warmroute \
 && /opt/warmroute/bin/pip install --no-cache-dir -c /source/requirements-dev.txt \
    '/source[envoy,events,kubernetes,replicas,tokenizer]'

FROM ${BASE} AS base
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH WARMROUTE_HOST="*" WARMROUTE_METRICS_HOST="*"
USER 65532:65532
EXPOSE 8080 9002 9003 9090

# `--target epp` takes the place of llm-d's picker image, whose charts pass only flags.
FROM base AS epp
ENTRYPOINT ["warmroute", "epp"]

FROM base
ENTRYPOINT ["warmroute"]
CMD ["--help"]
