"""Takes a push notice from GitHub, GitLab or Gitea. It only triggers a fetch: its body is never parsed."""

import hmac

from fastapi import APIRouter, Request

from reconciler.server.auth import HttpError
from reconciler.server.context import CurrentServer
from reconciler.wire.api import PREFIX

PATH = f"{PREFIX}/webhook"
LARGEST = 25 << 20  # GitHub's own limit

router = APIRouter(tags=["webhook"])


@router.post(PATH, status_code=202)
async def webhook(server: CurrentServer, request: Request) -> dict[str, bool]:
    """Signed in X-Hub-Signature-256, or with the secret itself in X-Gitlab-Token."""
    secret = server.webhook_secret.encode(errors="surrogateescape")
    signature = f"sha256={hmac.digest(secret, await request.body(), 'sha256').hex()}".encode()
    proofs = {"x-hub-signature-256": signature, "x-gitlab-token": secret}
    sent = {name: request.headers.get(name, "").encode("latin-1") for name in proofs}
    is_signed = any(hmac.compare_digest(sent[name], proof) for name, proof in proofs.items())
    if not (secret and server.follower and is_signed):
        hint = "Give the server RECONCILER_WEBHOOK_SECRET, and the webhook the same secret."
        raise HttpError(401, "the webhook isn't signed with this server's secret", hint)
    server.follower.wake()
    return {"fetching": True}
