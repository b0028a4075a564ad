"""A project's git repository."""


def git(project, *words, cwd="."):
    done = project.run("git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *words, cwd=cwd)
    assert done.code == 0, done.stderr
    return done.stdout.strip()


def commit(project, top="."):
    """Commit all that is below the folder `top`, in a new repository if need be. Returns the hash."""
    git(project, "init", "--quiet", cwd=top)
    git(project, "add", "--all", cwd=top)
    git(project, "commit", "--quiet", "--message", "Work", cwd=top)
    return git(project, "rev-parse", "HEAD")
