package docker

// Kind is a kind of engine, by how it publishes a port.
type Kind uint8

// The kinds.
const (
	RootfulDocker Kind = iota // translates, and listens from its service's cgroup
	RootfulPodman             // translates
	Rootless                  // listens as any program of its user does
)

// RootlessGap says why a range with ports: other cannot close a rootless engine's port in advance.
const RootlessGap = "a rootless engine's sockets look like those of the host's own programs"
