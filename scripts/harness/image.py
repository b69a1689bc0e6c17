"""The image and the chart on lab hosts."""

import shutil
from pathlib import Path

from .host import ADMIN, Host
from .paths import AGENT, ROOT, SHARE
from .process import Process, Result

RELEASE = "agent"


class Image:
    """Built from the Dockerfile, with the agent under test or one that the build compiles."""

    def __init__(self, version: str, compiled: bool = False) -> None:
        build = ["env", f"AGENT={AGENT}", str(ROOT / "scripts/image"), *["--compile"] * compiled, version]
        archive = Path(Process(build).wait(timeout=3600).stdout.strip())
        self.tag = f"v{version}"
        self.name = f"localhost/controlplane-agent:{self.tag}"
        self.archive = f"/lab/images/{archive.name}"

    def load(self, host: Host) -> None:
        host.run("ctr", "-n", "k8s.io", "images", "import", self.archive)

    def helm_upgrade(self, host: Host, *arguments: str, code: int = 0) -> Result:
        """Install or upgrade the chart with this image, through the load balancer."""
        if not (SHARE / "chart").exists():
            shutil.copytree(ROOT / "chart", SHARE / "chart")
        helm = ["helm", f"--kubeconfig={ADMIN}", "--namespace=kube-system"]
        image = f"--set=image.tag={self.tag},image.pullPolicy=Never"
        return host.run(
            *helm, "upgrade", "--install", RELEASE, "/lab/share/chart", image, *arguments, code=code, timeout=900
        )
