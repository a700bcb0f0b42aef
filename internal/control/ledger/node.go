package ledger

import (
	"iter"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
)

// nodeRecord is a node as it is stored.
type nodeRecord struct {
	api.Node
	recoveryRecord
}

// node is a node's record and all that is derived for it. One that is not
// registered stays as a placeholder, since its version key outlives it.
type node struct {
	nodeRecord
	registered bool
	version    int64
	// The revisions of the latest changes that bear on its rules: to its claims
	// or their grants, to its record, and to the grants alone.
	ruled, described, granted int64

	claims entrySet
	held   alloc.Space
	// holdings lists, for each bucket of numbers, the ports that have any of them.
	holdings map[uint8][]holding
	// twinned has the claims with a twin port, which no holding stands for.
	twinned entrySet
	// hadOverlap is set once two claims have held one number. Observed claims
	// bring that about, and so do ranges in two networks.
	hadOverlap bool
	targets    targets
	lists      sourceLists

	cooling                alloc.Space
	lastTCPUse, lastUDPUse lastUse
	lastName               map[ownedName]*release
	// latest is the time of the newest release, which the next must exceed
	// whatever the servers' clocks say.
	latest int64
}

// numbered yields the ports that have a host port.
func numbered(ports []api.Port) iter.Seq[*api.Port] {
	return func(yield func(*api.Port) bool) {
		for i := range ports {
			if ports[i].HostPort != 0 && !yield(&ports[i]) {
				return
			}
		}
	}
}

func (s *State) nodeOrPlaceholder(name string) *node {
	n := s.nodes[name]
	if n == nil {
		n = &node{claims: entrySet{}}
		n.Name = strings.Clone(name) // it may be part of a claim's data
		s.nodes[n.Name] = n
	}
	return n
}

// allNodes names the version key that stands for every node's. No node has this name.
const allNodes = "*"

// requireNode makes a transaction fail if the node or its numbers have changed.
func (s *State) requireNode(txn *Txn, name string) {
	for _, name := range [...]string{name, allNodes} {
		var revision int64
		if n := s.nodes[name]; n != nil {
			revision = n.version
		}
		txn.require(Key{KindNodeVersion, name}, revision)
	}
}

// registeredNode returns the node, or nil.
func (s *State) registeredNode(name string) *node {
	if n := s.nodes[name]; n != nil && n.registered {
		return n
	}
	return nil
}

func (s *State) applyNode(r Record) error {
	record, err := decodeNode(r)
	if err != nil {
		return err
	}
	n := s.nodeOrPlaceholder(r.Name)
	record.Name = n.Name
	if describesOtherwise(n.Node, record.Node) {
		n.described = r.Revision
	}
	n.nodeRecord, n.registered = record, !r.Deleted
	return nil
}

// UnknownNode is the refusal for a node that is not registered.
func UnknownNode(name string) *api.Error {
	return api.Errorf(api.CodeNodeUnknown, "node %q is not registered; start its agent, or if it has none, add it: berth nodes add %s --address IP", name, name).At("node")
}
