package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/google/btree"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
)

// State is what the records amount to. Only Apply and FreezeClaims change it;
// every other method may run concurrently with the others.
type State struct {
	epoch     versioned[Epoch]
	config    versioned[config]
	meta      map[string]int64 // the revision of each record of KindMeta
	ranges    map[string]api.Range
	spans     []rangeSpan // of all ranges, ascending
	policies  map[string]api.ServicePolicy
	tokens    map[string]versioned[token]
	tokenHash map[string]string // to name
	secrets   map[string]versioned[[]byte]

	reservations map[string]reservation
	reserved     alloc.Set

	nodes    map[string]*node
	claims   *btree.BTreeG[named]
	services map[string]entrySet
	// doubtful has the claims of services that may be unpublished for reasons of their own.
	doubtful entrySet
	expiring map[*entry]time.Time
	releases map[string]*release // by uid

	accounts map[string]*account // by owner

	adapters map[string]api.Adapter
	access   access
	people   people
	sources  sources
	recovery recovery
	past     past
	// rangesChanged is the revision of the latest change to any range, and rangeRevisions that of each.
	rangesChanged  int64
	rangeRevisions map[string]int64

	scratch []api.Port // for Apply, so that loading makes little garbage
}

type versioned[T any] struct {
	value    T
	revision int64
}

type rangeSpan struct {
	api.Span
	name string
	// reach is the highest number of this span and all before it.
	reach api.HostPort
}

// entry is a live claim. It never changes; an update makes a new entry.
type entry struct {
	name     string
	service  string
	data     string // packed
	node     *node
	account  *account
	revision int64
	// ruled is the revision since which it has asked the same of its node's rules.
	ruled int64
}

// named repeats an entry's name, so that a search of the tree need not visit
// every entry on its way.
type named struct {
	name  string
	entry *entry
}

type entrySet map[*entry]struct{}

func (e *entry) claim() api.Claim {
	c, _ := unpack(e.data, make([]api.Port, 0, 4)) // Apply has checked it
	return c
}

// revisionOrZero is the revision that a condition compares with, also for a claim that is absent.
func (e *entry) revisionOrZero() int64 {
	if e == nil {
		return 0
	}
	return e.revision
}

// NewState returns the state of no records.
func NewState() *State {
	return &State{
		meta:           map[string]int64{},
		ranges:         map[string]api.Range{},
		policies:       map[string]api.ServicePolicy{},
		tokens:         map[string]versioned[token]{},
		tokenHash:      map[string]string{},
		secrets:        map[string]versioned[[]byte]{},
		reservations:   map[string]reservation{},
		nodes:          map[string]*node{},
		claims:         btree.NewG(32, func(a, b named) bool { return a.name < b.name }),
		services:       map[string]entrySet{},
		doubtful:       entrySet{},
		expiring:       map[*entry]time.Time{},
		releases:       map[string]*release{},
		accounts:       map[string]*account{},
		adapters:       map[string]api.Adapter{},
		access:         newAccess(),
		people:         people{signIns: map[string]versioned[api.SignIn]{}},
		sources:        sources{headers: map[string]versioned[sourceRecord]{}, values: map[string]api.NetworkSet{}},
		recovery:       recovery{nodes: map[string]*node{}, lostReleases: map[string]bool{}},
		past:           past{volumes: map[string]*volume{}, shelves: map[shelfID]*shelf{}},
		rangeRevisions: map[string]int64{},
	}
}

// Apply takes in one record. The records of one revision, or of a whole
// listing, may come in any order. Unknown kinds are passed over.
func (s *State) Apply(r Record) error {
	var err error
	switch r.Kind {
	case KindClaim:
		err = s.applyClaim(r)
	case KindRelease:
		err = s.applyRelease(r)
	case KindNodeVersion:
		s.nodeOrPlaceholder(r.Name).version = r.liveRevision()
	case KindNode:
		err = s.applyNode(r)
	case KindRange:
		s.rangesChanged = max(s.rangesChanged, r.Revision)
		err = s.applyRange(r)
	case KindService:
		err = applyJSON(s.policies, r)
	case KindReservation:
		err = s.applyReservation(r)
	case KindAdapter:
		err = applyJSON(s.adapters, r)
	case KindGrant:
		err = s.applyGrant(r)
	case KindBan:
		err = s.applyBan(r)
	case KindSource:
		err = s.applySource(r)
	case KindNetworks:
		err = s.applyNetworks(r)
	case KindPast:
		err = s.applyPast(r)
	case KindToken:
		err = s.applyToken(r)
	case KindSetting:
		err = s.applySetting(r)
	case KindSignIn:
		err = s.applySignIn(r)
	case KindSecret:
		s.secrets[r.Name] = versioned[[]byte]{r.Value, r.Revision}
	case KindMeta:
		err = s.applyMeta(r)
	}
	if err == nil {
		err = s.applyRecovery(r)
	}
	if err != nil {
		return fmt.Errorf("record %s: %w", r.Key, err)
	}
	return nil
}

// liveRevision is what a condition on the record must compare with.
func (r Record) liveRevision() int64 {
	if r.Deleted {
		return 0
	}
	return r.Revision
}

// decodeOrZero reads a JSON record. A deletion gives the zero value.
func decodeOrZero[T any](r Record) (v T, err error) {
	if !r.Deleted {
		err = json.Unmarshal(r.Value, &v)
	}
	return v, err
}

func applyJSON[T any](m map[string]T, r Record) error {
	v, err := decodeOrZero[T](r)
	if r.Deleted {
		delete(m, r.Name)
	} else if err == nil {
		m[r.Name] = v
	}
	return err
}

func (s *State) applyMeta(r Record) (err error) {
	s.meta[r.Name] = r.liveRevision()
	switch r.Key {
	case EpochKey():
		s.epoch = versioned[Epoch]{revision: r.liveRevision()}
		if !r.Deleted {
			s.epoch.value, err = ParseEpoch(r.Value)
			completeEpoch(&s.epoch.value, r.Revision)
		}
	case configKey():
		s.config.revision = r.liveRevision()
		s.config.value, err = decodeOrZero[config](r)
	}
	return err
}

func (s *State) applyRange(r Record) error {
	if err := applyJSON(s.ranges, r); err != nil {
		return err
	}
	if s.rangeRevisions[r.Name] = r.Revision; r.Deleted {
		delete(s.rangeRevisions, r.Name)
	}
	s.spans = slices.DeleteFunc(s.spans, func(rs rangeSpan) bool { return rs.name == r.Name })
	for _, span := range s.ranges[r.Name].Ports {
		s.spans = append(s.spans, rangeSpan{Span: span, name: r.Name})
	}
	slices.SortFunc(s.spans, func(a, b rangeSpan) int { return cmp.Compare(a.First, b.First) })
	var reach api.HostPort
	for i := range s.spans {
		reach = max(reach, s.spans[i].Last)
		s.spans[i].reach = reach
	}
	return nil
}

func (s *State) applyClaim(r Record) error {
	if r.Deleted {
		if old, ok := s.claims.Delete(named{name: r.Name}); ok {
			s.unindex(old.entry)
			old.entry.node.ruled = r.Revision
			s.access.claimIsNow(r.Name, "")
		}
		return nil
	}
	data := string(r.Value)
	c, err := unpack(data, s.scratch[:0])
	if err != nil || c.Name != r.Name {
		return errDamaged
	}
	s.scratch = c.Ports
	e := &entry{name: c.Name, service: c.Service, data: data, node: s.nodeOrPlaceholder(c.Node), account: s.account(c.Owner), revision: r.Revision}
	old, replaced := s.claims.ReplaceOrInsert(named{e.name, e})
	e.ruled = ruledAt(old.entry, c, r.Revision)
	e.node.ruled = max(e.node.ruled, e.ruled)
	if replaced {
		s.unindex(old.entry)
		old.entry.node.ruled = max(old.entry.node.ruled, e.ruled)
	}
	s.access.claimIsNow(c.Name, c.UID)
	e.node.hold(e, c.Ports)
	e.node.targets.count(c, e.account.owner, 1)
	e.node.lists.count(c, e.account.owner, 1)
	e.account.claims += cost(data)
	if c.Service != "" {
		set := s.services[c.Service]
		if set == nil {
			set = entrySet{}
			s.services[c.Service] = set
		}
		set[e] = struct{}{}
		s.access.coverAll(e, 1)
	}
	if mayBeWithheld(c) {
		s.doubtful[e] = struct{}{}
	}
	if c.TTL != 0 {
		s.expiring[e] = c.Expires
	}
	return nil
}

func (s *State) unindex(e *entry) {
	c := e.claim()
	e.node.free(e, c.Ports)
	e.node.targets.count(c, e.account.owner, -1)
	e.node.lists.count(c, e.account.owner, -1)
	e.account.claims -= cost(e.data)
	delete(s.expiring, e)
	delete(s.doubtful, e)
	s.access.coverAll(e, -1)
	if delete(s.services[e.service], e); len(s.services[e.service]) == 0 {
		delete(s.services, e.service)
	}
}

// entry returns the live claim of this name, or nil.
func (s *State) entry(name string) *entry {
	found, _ := s.claims.Get(named{name: name})
	return found.entry
}

// Epoch returns the epoch. Its ID is empty if the store holds no data yet.
func (s *State) Epoch() Epoch { return s.epoch.value }

// EpochCondition must hold for every commit, so that nothing that was decided
// before a restore lands after it.
func (s *State) EpochCondition() Condition { return Condition{EpochKey(), s.epoch.revision} }

// MetaCondition holds until a record of KindMeta is rewritten.
func (s *State) MetaCondition(key Key) Condition { return Condition{key, s.meta[key.Name]} }

func sortedValues[T any](m map[string]T) []T {
	values := make([]T, 0, len(m))
	for _, name := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[name])
	}
	return values
}
