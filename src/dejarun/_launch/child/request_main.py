"""The script that a request's replay starts, in place of the server."""

from dejarun._launch.child import main

if __name__ == "__main__":
    if main.of_a_request is None:
        raise SystemExit("dejarun: this script is started by `dejarun replay TAPE`.")
    main.of_a_request.replay_request()
