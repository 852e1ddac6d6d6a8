"""Whether W&B can be used without a prompt."""

import netrc
import os
from urllib.parse import urlsplit


def has_wandb_login() -> bool:
    """Without one, W&B would ask for a key at a terminal that a job does not have."""
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
