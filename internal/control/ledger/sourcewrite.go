package ledger

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// The most that one transaction changes of a source. An agent writes it to the
// kernel in one go, and a release may be waiting behind it.
const (
	maxChangedNetworks = 8000
	maxShardBytes      = 512 << 10
)

// writePatience is how long others wait for the next step of a write, before they take it to be cut short.
const writePatience = time.Minute

// SourceWrite is a request to store a source, with its value and status.
type SourceWrite struct {
	api.NamedSource
	// ID is the same for every step of one request.
	ID string
	// Yields is set if the write is only for a source that does not exist yet.
	Yields bool
	// Begun is set once a step has been stored.
	Begun bool
}

// WriteSource decides the next step of a write. If there are several, networks
// that both the old and the new value cover stay covered throughout.
func (s *State) WriteSource(w SourceWrite, now time.Time) (step Step) {
	old := s.sources.headers[w.Name]
	if (w.Begun || w.Yields && old.revision != 0) && old.value.Writer != w.ID {
		return Step{Err: api.Errorf(api.CodeExists, "source %q was changed by somebody else meanwhile; look at it with berth sources, and repeat this if it is still meant", w.Name)}
	}
	have := s.sources.values[w.Name]
	shards := editShards(w.Name, have, w.Networks, true)
	if shards.more {
		if adding := editShards(w.Name, have, w.Networks, false); len(adding.Writes) > 0 {
			shards, shards.more = adding, true
		}
	}
	header := sourceRecord{NamedSource: w.NamedSource, Writer: w.ID}
	header.Networks = api.NetworkSet{}
	if shards.more {
		header.Status = api.SourceStatus{Error: "a change is under way, or was cut short; if this stays, repeat it", Due: now.Add(writePatience).UTC()}
		if old.value.SameOrigin(w.NamedSource) {
			header.Status.Refreshed = old.value.Status.Refreshed
		}
	}
	if header.Status.Size = have.Len() + shards.growth; w.OfBan {
		header.KeepUntil = now.Add(writePatience).UTC()
	}
	step.require(Key{KindSource, w.Name}, old.revision)
	step.put(Key{KindSource, w.Name}, encode(header))
	step.Writes, step.Again = append(step.Writes, shards.Writes...), shards.more
	return step
}

// shardEdits are the writes of one step towards a value.
type shardEdits struct {
	Txn
	growth int
	// more is set if the transaction was full before the last shard.
	more bool
}

func editShards(source string, have, want api.NetworkSet, mayRemove bool) (e shardEdits) {
	changed, size := 0, 0
	for i := range api.NetworkShards {
		was, next := have.Shard(i), want.Shard(i)
		added, removed := api.DiffShards(was, next)
		if !mayRemove {
			if len(added) == 0 {
				continue
			}
			next = slices.Concat(next, removed)
			slices.SortFunc(next, netip.Prefix.Compare)
			removed = nil
		}
		if len(added)+len(removed) == 0 {
			continue
		}
		data := packShard(next)
		changed, size = changed+len(added)+len(removed), size+len(data)
		if len(e.Writes) > 0 && (changed > maxChangedNetworks || size > maxShardBytes) {
			e.more = true
			break
		}
		e.growth += len(next) - len(was)
		e.Writes = append(e.Writes, Record{Key: shardKey(source, i), Value: data, Deleted: len(next) == 0})
	}
	return e
}

// Defined returns what is to be stored for a normalized definition, and whether that changes anything.
func (s *State) Defined(given api.NamedSource, now time.Time) (next api.NamedSource, changes bool) {
	old, exists := s.Source(given.Name)
	same := exists && old.SameOrigin(given)
	switch {
	case !given.Refreshes():
		given.Status.Refreshed = now.UTC()
		return given, !same || old.File != given.File || old.Status.Error != "" || !old.Networks.Equal(given.Networks)
	case same:
		given.Networks, given.Status.Refreshed = old.Networks, old.Status.Refreshed
	}
	return given, !same || old.Every != given.Every
}

// userOf names a range or a ban that has a source, or is "".
func (s *State) userOf(source string, ranges []api.Range, now time.Time) string {
	for _, r := range ranges {
		if slices.Contains(r.SourceNames(), source) {
			return "range " + r.Name
		}
	}
	for _, b := range s.Bans(now) {
		if b.Source == source {
			return "ban " + b.Name
		}
	}
	return ""
}

func (s *State) checkUnused(source string, ranges []api.Range, now time.Time) error {
	if user := s.userOf(source, ranges, now); user != "" {
		return errSourceInUse(source, user)
	}
	return nil
}

// CheckUnclaimed refuses to remove a source that is among a port's own.
func (s *State) CheckUnclaimed(source string) (err error) {
	uses := func(p api.Port) bool { return slices.Contains(p.Allow, api.Source(source)) }
	s.claims.Ascend(func(c named) bool {
		if slices.ContainsFunc(c.entry.claim().Ports, uses) {
			err = errSourceInUse(source, "claim "+c.name)
		}
		return err == nil
	})
	return err
}

func errSourceInUse(source, user string) error {
	return api.Errorf(api.CodeRangeInUse, "cannot remove source %q, since %s uses it; change or remove that first", source, user)
}

// RemoveSource decides a request to remove a source. It and a change of the ranges,
// or a new ban of a source, make each other fail.
func (s *State) RemoveSource(name string, now time.Time) Step {
	header, exists := s.sources.headers[name]
	if !exists {
		return Step{}
	}
	if err := s.checkUnused(name, s.Ranges(), now); err != nil {
		return Step{Err: err}
	}
	txn := s.configTxn(s.config.value.Shrink)
	txn.Conditions = append(txn.Conditions, s.MetaCondition(rangeBansKey()))
	txn.require(Key{KindSource, name}, header.revision)
	txn.delete(Key{KindSource, name})
	for i := range api.NetworkShards {
		if len(s.sources.values[name].Shard(i)) > 0 {
			txn.delete(shardKey(name, i))
		}
	}
	return Step{Txn: txn}
}

func unknownSource(user, name string) *api.Error {
	return api.Errorf(api.CodeInvalid, "%s names the source %q, which is not defined; define it under sources: in berth.yaml, or list those that are: berth sources", user, name)
}

func (r sourceRecord) due(now time.Time) bool { return r.Refreshes() && !r.Status.Due.After(now) }

// DueSources returns those that are to be refreshed, without their values.
func (s *State) DueSources(now time.Time) (due []api.NamedSource) {
	for _, header := range s.sources.headers {
		if header.value.due(now) {
			due = append(due, header.value.NamedSource)
		}
	}
	return due
}

// BeginRefresh decides whether the write with this ID gets to refresh a source.
// If it does, no other tries before until.
func (s *State) BeginRefresh(name, id string, now, until time.Time) (step Step) {
	if header := s.sources.headers[name]; header.value.due(now) {
		header.value.Writer, header.value.Status.Due = id, until.UTC()
		step.require(Key{KindSource, name}, header.revision)
		step.put(Key{KindSource, name}, encode(header.value))
	}
	return step
}

// SourcePlan is what a request does to the named sources.
type SourcePlan struct {
	// Write is stored before the ranges change, and Remove goes after.
	Write   []api.NamedSource
	Remove  []string
	Changes []api.Change[api.NamedSource]
	Effects []api.Effect
}

// PlanSources checks the normalized sources of a request against the ranges that it leaves.
func (s *State) PlanSources(req api.Apply, now time.Time) (plan SourcePlan, err error) {
	before, after, ranges := s.Sources(), s.Sources(), s.rangesAfter(req)
	for _, given := range req.Sources {
		if next, changes := s.Defined(given, now); changes {
			plan.Write, after[given.Name] = append(plan.Write, next), next
			plan.add(before, after, given.Name, ranges, s.Bans(now))
		}
	}
	for _, old := range sortedValues(before) {
		listed := slices.ContainsFunc(req.Sources, func(given api.NamedSource) bool { return given.Name == old.Name })
		if !req.Prune || listed || old.OfBan {
			continue
		}
		if inUse := s.checkUnused(old.Name, ranges, now); inUse == nil || !req.KeepUsedSources {
			delete(after, old.Name)
			plan.Remove, err = append(plan.Remove, old.Name), cmp.Or(err, inUse)
			plan.add(before, after, old.Name, nil, nil)
		}
	}
	if len(after) > max(api.MaxNamedSources, len(before)) {
		err = errTooManySources()
	}
	return plan, cmp.Or(err, s.checkShutOut(req, ranges, before, after, now))
}

func errTooManySources() error {
	return api.Errorf(api.CodeQuotaExceeded, "a cluster may have %d named sources and long ban lists; remove some: berth sources", api.MaxNamedSources)
}

// rangesAfter returns the ranges that a request leaves, by name.
func (s *State) rangesAfter(req api.Apply) []api.Range {
	next := map[string]api.Range{}
	for name, r := range s.ranges {
		if !req.Prune && !slices.Contains(req.Remove, name) {
			next[name] = r
		}
	}
	for _, r := range req.Ranges {
		next[r.Name] = r
	}
	return sortedValues(next)
}

// checkSourceNames refuses ranges that name a source which is neither stored nor in the request.
func (s *State) checkSourceNames(req api.Apply, changes []api.Change[api.Range]) error {
	for _, change := range changes {
		for _, name := range cmp.Or(change.After, &api.Range{}).SourceNames() {
			_, stored := s.sources.headers[name]
			if !stored && !slices.ContainsFunc(req.Sources, func(given api.NamedSource) bool { return given.Name == name }) {
				return unknownSource("range "+change.Name, name)
			}
		}
	}
	return nil
}
