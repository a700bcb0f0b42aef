package adapter

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
)

// The labels by which an adapter knows its claims.
const (
	// containerLabel has the container's name, and marks the claims that an adapter keeps.
	containerLabel = "berth.docker.container"
	// idLabel has the container's id, which outlasts a rename and tells it from another of its name.
	idLabel = "berth.docker.id"
	// engineLabel has the socket of the container's engine.
	engineLabel = "berth.docker.engine"
)

// clockSlack is how far a host's clock may be ahead of its servers'.
const clockSlack = time.Minute

// host is what the adapters of one node's engines share.
type host struct {
	// sockets are in the order of the flags.
	sockets []string

	// mu lets one pass at a time read and write the node's claims. It is not held while an engine is asked.
	mu sync.Mutex
	// lists has what each engine last showed, by socket.
	lists map[string][]running
}

// madeFor reports whether a claim is a container's. One without an id, as stored
// data may have, goes by the name, the numbers and which of the two came first.
func madeFor(c api.Claim, container running) bool {
	if id := c.Labels[idLabel]; id != "" {
		return id == container.id
	}
	has := func(p api.Port) bool {
		return slices.ContainsFunc(container.AskedPorts(), func(now api.Port) bool { return now.Span().Overlaps(p.Span()) })
	}
	return c.Labels[containerLabel] == container.Name && container.created.Before(c.Created.Add(clockSlack)) && slices.ContainsFunc(c.Ports, has)
}

// owns reports whether a claim is for the engine at a socket to keep or release. One that
// names no engine is nobody's to release until every engine has shown that it lacks its container.
func (h *host) owns(socket string, c api.Claim) bool {
	runsIn := func(socket string) bool {
		return slices.ContainsFunc(h.lists[socket], func(container running) bool { return madeFor(c, container) })
	}
	switch engine := c.Labels[engineLabel]; {
	case slices.Contains(h.sockets, engine):
		return engine == socket
	case runsIn(socket):
		return true
	default:
		return engine == "" && len(h.lists) == len(h.sockets) && !slices.ContainsFunc(h.sockets, runsIn)
	}
}

// nameFor returns the name of a container's claim. A claim that it has keeps its name, whatever the order of the
// flags is now. Otherwise only the first engine's containers go without a mark of their engine.
func (p *pass) nameFor(container running) string {
	plain := claimName(p.Node, container.Name)
	marked := claimName(p.Node, fmt.Sprintf("%s.%.3x", container.Name, sha256.Sum256([]byte(p.Engine.socket))))
	for _, c := range p.byContainer[container.Name] {
		if madeFor(c, container) {
			return c.Name
		}
	}
	if _, taken := p.others[plain]; taken || p.Engine.socket != p.host.sockets[0] {
		return marked
	}
	return plain
}

// claimName ends in the node, since every host can have a container of one name.
// A token of one node can make no other.
func claimName(node, container string) string {
	name := "docker." + container + "." + node
	if len(name) > api.MaxName {
		return fmt.Sprintf("docker.%.8x.%s", sha256.Sum256([]byte(container)), node)
	}
	return name
}

// unfollowed tells of a claim whose engine is not among the flags. Nothing shows whether its container
// has ended, so it stays. Only the first engine's adapter tells.
func (p *pass) unfollowed() error {
	if p.Engine.socket != p.host.sockets[0] {
		return nil
	}
	var sockets []string
	for _, c := range p.others {
		if socket := c.Labels[engineLabel]; socket != "" && !slices.Contains(p.host.sockets, socket) {
			sockets = append(sockets, socket)
		}
	}
	if len(sockets) == 0 {
		return nil
	}
	return fmt.Errorf("it has claims of containers, but runs without --docker=%s", slices.Min(sockets))
}
