package api

// The labels that berth-kube writes and agents read.
const (
	// ClusterLabel, on a node or a claim, names the Kubernetes cluster that it belongs to.
	ClusterLabel = "berth.dev/cluster"
	// ObjectUIDLabel, on a claim, has the uid of the Pod, GameServer or Nomad allocation that holds it.
	ObjectUIDLabel = "berth.dev/uid"
)

// HostNetworkLabel marks the claim of a container that uses the host's network.
const HostNetworkLabel = "berth.docker.host-network"

// ContainerProblemLabel says, on the claim of a container, why a label that gives its ports their own sources cannot be honoured.
const ContainerProblemLabel = "berth.docker.problem"

// DockerPublishes reports whether Docker leads the claim's ports to a container. The ports of one
// on the host's network are only those that its image declares, and the host's own programs may have them.
func (c Claim) DockerPublishes() bool {
	return c.ManagedBy == ManagedByDocker && c.Labels[HostNetworkLabel] == ""
}
