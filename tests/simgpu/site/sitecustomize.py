from tests.simgpu import install

install.install()
