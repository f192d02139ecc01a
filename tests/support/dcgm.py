"""A stand-in for NVIDIA's DCGM exporter. Its lines are laid out as the real one's are."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

METRICS = {
    "percent": "DCGM_FI_DEV_GPU_UTIL",
    "active": "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "mib": "DCGM_FI_DEV_FB_USED",
    "watts": "DCGM_FI_DEV_POWER_USAGE",
    "degrees": "DCGM_FI_DEV_GPU_TEMP",
    "other": "DCGM_FI_DEV_GPU_TEMP_LIMIT",
}


def lines(gpu, pod="", instance=None, **values):
    labels = f'gpu="{gpu}",UUID="GPU-{gpu}",device="nvidia{gpu}",modelName="NVIDIA A100-SXM4-80GB"'
    if instance:
        labels += ',GPU_I_PROFILE="{}",GPU_I_ID="{}"'.format(*instance)
    if pod:
        labels += ',container="main",namespace="{}",pod="{}"'.format(*pod.split("/"))
    return "".join(
        f"# TYPE {METRICS[key]} gauge\n{METRICS[key]}{{{labels}}} {value}\n" for key, value in values.items()
    )


@contextmanager
def stand_in_exporter(address):
    """It answers with `text`, or not at all while `is_stuck`."""
    state, over = SimpleNamespace(text="", is_stuck=False, requests=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, "Authorization" in self.headers))
            if state.is_stuck:
                over.wait()
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(state.text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        state.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield state
        finally:
            over.set()
            server.shutdown()
