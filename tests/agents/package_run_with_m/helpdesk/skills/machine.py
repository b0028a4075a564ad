import os
import platform
import shutil


def run():
    return f"{platform.node()} {os.getpid()} {os.cpu_count()} {os.getloadavg()} {shutil.disk_usage('.').free}"
