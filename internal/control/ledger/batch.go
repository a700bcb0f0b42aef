package ledger

import (
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
)

// A batch must fit etcd's defaults: 128 operations along any path through
// nested transactions, and 1.5 MiB in all.
const (
	maxParts      = 60
	maxPartOps    = 60
	maxBatchBytes = 256 << 10 // plus one request
)

// Batch decides many requests against one State, for one commit. Its parts
// are independent transactions, one for each node, so that a conflict on one
// node does not hold up the others.
//
// The State must not change while a Batch is in use.
type Batch struct {
	state *State
	now   time.Time
	parts []*part
	byKey map[string]*part // by node
	names map[string]bool  // claims that the batch has decided on
	bytes int
	// effect is that of the decision that is being made.
	effect Effect
	// grown is what the batch adds to each owner's claims, in bytes.
	grown map[string]int64
	// taken holds the numbers that one part grants. The parts take turns with it,
	// since a bitmap for each would be most of what a batch allocates.
	taken   alloc.Space
	takenBy *part
}

// part is the batch's transaction for one node.
type part struct {
	Txn
	index int
	node  string
	// granted holds the new claims.
	granted []api.Claim
	// targets holds the addresses of the new and the changed claims.
	targets targets
	// latest is the time of this part's newest release.
	latest int64
	// bumped is set once the part rewrites the node's version key.
	bumped bool
	// sealed is set once the part changes the node itself, which would make
	// further decisions on that node stale.
	sealed bool
}

// Decision is the answer to a request. It stands only if its part commits;
// that goes for a refusal too, which a stale State may have caused.
type Decision struct {
	// Later is set if the request must wait for the next batch.
	Later bool
	// Part is an index into the batch's Parts.
	Part int
	// Writes is set if the request changes anything.
	Writes bool

	Claim   api.Claim
	Node    api.Node
	Created bool
	Err     error
}

// NewBatch starts a batch.
func (s *State) NewBatch(now time.Time) *Batch {
	return &Batch{state: s, now: now.UTC(), byKey: map[string]*part{}, names: map[string]bool{}, grown: map[string]int64{}}
}

// Conditions must hold for any part to commit.
func (b *Batch) Conditions() []Condition {
	return []Condition{b.state.EpochCondition(), {configKey(), b.state.config.revision}}
}

// Parts returns the batch's transactions.
func (b *Batch) Parts() []Txn {
	txns := make([]Txn, len(b.parts))
	for i, p := range b.parts {
		txns[i] = p.Txn
	}
	return txns
}

// Whole returns the batch as one transaction, which stands only if nothing at
// all has been committed since the State. It rewrites the version key of all nodes in
// place of each one's own, which halves the writes of a batch of claims.
func (b *Batch) Whole() Txn {
	whole, bumped := Txn{Writes: make([]Record, 0, len(b.parts)+1)}, false
	for _, p := range b.parts {
		bumped = bumped || p.bumped
		for _, r := range p.Writes {
			if r.Kind != KindNodeVersion {
				whole.Writes = append(whole.Writes, r)
			}
		}
	}
	if bumped {
		whole.put(Key{KindNodeVersion, allNodes}, nil)
	}
	return whole
}

// Full reports whether a request for one more node would have to wait.
func (b *Batch) Full() bool { return len(b.parts) == maxParts || b.bytes > maxBatchBytes }

// part returns the node's part, or nil if it has no room for another request.
func (b *Batch) part(nodeName string) *part {
	if p := b.byKey[nodeName]; p != nil {
		const perRequest = 4 // a claim, the two records of its release, and the node's version key
		if p.sealed || b.bytes > maxBatchBytes || max(len(p.Conditions), len(p.Writes))+perRequest > maxPartOps {
			return nil
		}
		return p
	}
	if b.Full() {
		return nil
	}
	p := &part{index: len(b.parts), node: nodeName}
	p.Conditions, p.Writes = make([]Condition, 0, 3), make([]Record, 0, 2) // enough for one claim
	b.state.requireNode(&p.Txn, nodeName)
	b.parts, b.byKey[nodeName] = append(b.parts, p), p
	return p
}

// claimPart returns the part in which to decide on a claim, conditional on the
// claim's own key: the node's version key alone would let two servers grant one name
// on two nodes. The entry is nil if there is no such claim.
func (b *Batch) claimPart(name, nodeIfNew string) (*part, *entry) {
	if b.names[name] {
		return nil, nil
	}
	e := b.state.entry(name)
	if e != nil {
		nodeIfNew = e.node.Name
	}
	p := b.part(nodeIfNew)
	if p != nil {
		b.names[name] = true
		p.require(Key{KindClaim, name}, e.revisionOrZero())
	}
	return p, e
}

// takenIn returns the numbers that the part has granted, until the next call.
func (b *Batch) takenIn(p *part) *alloc.Space {
	if b.takenBy != p {
		b.takenBy.eachGrant(b.taken.Remove)
		p.eachGrant(b.taken.Add)
		b.takenBy = p
	}
	return &b.taken
}

func (p *part) eachGrant(do func(api.Protocol, api.Span)) {
	for i := 0; p != nil && i < len(p.granted); i++ {
		for port := range numbered(p.granted[i].Ports) {
			do(port.Protocol, port.Span())
		}
	}
}

func (b *Batch) put(p *part, key Key, value []byte) {
	p.put(key, value)
	b.effect = max(b.effect, b.state.effectOf(Record{Key: key, Value: value}))
	b.bytes += len(value) + len(key.Name)
}

// bump rewrites the node's version key, which makes other servers' decisions on the
// node's numbers and target addresses fail.
func (p *part) bump() {
	if !p.bumped {
		p.bumped = true
		p.put(Key{KindNodeVersion, p.node}, nil)
	}
}

// answer completes a decision that was made in this part.
func (p *part) answer(d Decision) Decision {
	d.Part = p.index
	return d
}
