# The server for Kubernetes: see docs/administrators/kubernetes.md.
FROM python:3.12-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp --no-create-home reconciler

COPY pyproject.toml README.md /src/
COPY reconciler /src/reconciler
RUN pip install --no-cache-dir '/src[kubernetes]' && rm -rf /src

USER 10001
ENV HOME=/tmp PYTHONUNBUFFERED=1
EXPOSE 8640
ENTRYPOINT ["reconciler"]
CMD ["serve", "--kubernetes", "--listen", "0.0.0.0:8640"]
