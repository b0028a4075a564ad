"""What the tests share: a loopback world, and a project to run dejarun in."""
