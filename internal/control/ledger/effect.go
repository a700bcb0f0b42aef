package ledger

// Effect says how a change bears on a store that is short of room. The smaller
// it is, the longer such a store goes on accepting the change.
type Effect int

const (
	// Closes frees something, or changes who may get in.
	Closes Effect = iota
	// Keeps rewrites what is stored already, as a renewal does. It takes room
	// only until the store drops its history.
	Keeps
	// Grows stores more.
	Grows
)

// EffectOf returns the largest effect of a transaction's writes.
func (s *State) EffectOf(txn Txn) Effect {
	effect := Closes
	for _, r := range txn.Writes {
		effect = max(effect, s.effectOf(r))
	}
	return effect
}

func (s *State) effectOf(r Record) Effect {
	if r.Deleted {
		return Closes
	}
	switch r.Kind {
	case KindNodeVersion, KindRelease:
		return Closes
	case KindPast:
		return Closes // the history has room of its own
	case KindRange, KindService, KindBan, KindSource, KindSetting:
		return Closes // only an admin writes these, and even a new one closes ports
	case KindNetworks:
		const slack = 16 // networks, so that a short list can always be changed
		name, shard, _ := ShardAt(r.Key)
		if len(r.Value) <= len(packShard(s.sources.values[name].Shard(shard)))+5*slack {
			return Closes
		}
	case KindToken:
		if _, replaces := s.tokens[r.Name]; replaces {
			return Closes
		}
	case KindAdapter:
		if _, replaces := s.adapters[r.Name]; replaces {
			return Keeps
		}
	case KindMeta:
		if r.Key == configKey() || r.Key == rangeBansKey() {
			return Closes
		}
		return Keeps
	case KindClaim:
		const slack = 32 // bytes, for the target addresses and the ready flag
		if old := s.entry(r.Name); old != nil && len(r.Value) <= len(old.data)+slack {
			return Keeps
		}
	case KindNode:
		return s.effectOnNode(r)
	}
	return Grows
}

func (s *State) effectOnNode(r Record) Effect {
	old := s.registeredNode(r.Name)
	if old == nil {
		return Grows
	}
	next, err := decodeOrZero[nodeRecord](r)
	if err == nil && next.Status.Draining && !old.Status.Draining {
		return Closes
	}
	return Keeps
}

// Decide makes one decision in the batch, and says what effect it has.
func (b *Batch) Decide(decide func(*Batch) Decision) (Decision, Effect) {
	b.effect = Closes
	d := decide(b)
	return d, b.effect
}
