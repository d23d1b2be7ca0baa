# By platform. On Kubernetes the names come from the nodes' labels, and only MI300 is one that AMD has published.
accelerators: {auto: MI300, mi300x: MI300, mi325x: MI325, mi350x: MI350, mi355x: MI355}
# On a virtual machine, SkyPilot gives a container NVIDIA's devices only. Kubernetes ignores this.
config:
  docker:
    run_options: [--device=/dev/kfd, --device=/dev/dri, --group-add=video, --ulimit=memlock=-1]
