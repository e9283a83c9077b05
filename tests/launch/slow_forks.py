"""For a fork server to import: each fork takes a while, and a rank notes how many there are when it dials the store."""

import os
import time

import psutil

from pipetrain.launch import rendezvous

_connect = rendezvous._connect


def connect(*address):
    os.environ["RANKS_AT_DIALLING"] = str(len(psutil.Process().parent().children()))
    return _connect(*address)


rendezvous._connect = connect
os.register_at_fork(before=lambda: time.sleep(0.3))
