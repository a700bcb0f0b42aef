package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// people is the part of the State that says who has signed in, and how.
type people struct {
	settings api.Settings
	signIns  map[string]versioned[api.SignIn] // by the hash of the secret
}

func settingsKey() Key { return Key{KindSetting, "cluster"} }

func (s *State) applySetting(r Record) (err error) {
	s.people.settings, err = decodeOrZero[api.Settings](r)
	return err
}

func (s *State) applySignIn(r Record) error {
	in, err := decodeOrZero[api.SignIn](r)
	if s.people.signIns[r.Name] = (versioned[api.SignIn]{in, r.Revision}); r.Deleted {
		delete(s.people.signIns, r.Name)
	}
	return err
}

// Settings returns the cluster's, with their secret.
func (s *State) Settings() api.Settings { return s.people.settings }

func (s *State) nextSettings(req api.Apply) api.Settings {
	next := req.Settings
	if next.SignIn == nil && !req.Prune && !req.RemoveSignIn {
		next.SignIn = s.people.settings.SignIn
	}
	if next.TrustedProxies == nil && !req.Prune {
		next.TrustedProxies = s.people.settings.TrustedProxies
	}
	return next
}

// personOf returns what a sign-in may do.
func (s *State) personOf(hash string) (api.Token, bool) {
	in, found := s.people.signIns[hash]
	if !found || s.people.settings.SignIn == nil {
		return api.Token{}, false
	}
	t, mapped := s.people.settings.SignIn.TokenOf(in.value)
	t.SignIn = hash
	return t, mapped
}

// judged says what a sign-in gives under some settings.
func judged(in api.SignIn, p *api.Provider) api.SignIn {
	in.Role, in.Problem = "", ""
	switch {
	case p == nil:
		in.Problem = "signIn has been removed"
	case in.Issuer != p.Issuer:
		in.Problem = "it is from another issuer, " + in.Issuer
	default:
		t, mapped := p.TokenOf(in)
		if in.Role = t.Role; !mapped {
			in.Problem = "none of its groups is listed"
		}
	}
	return in
}

// SignIns returns those that last, by person and then the oldest first.
func (s *State) SignIns(now time.Time) []api.SignIn {
	list := []api.SignIn{}
	for _, in := range s.people.signIns {
		if in.value.Expires.After(now) {
			list = append(list, judged(in.value, s.people.settings.SignIn))
		}
	}
	slices.SortFunc(list, func(a, b api.SignIn) int {
		return cmp.Or(cmp.Compare(a.Person, b.Person), a.Created.Compare(b.Created))
	})
	return list
}

// PutSignIn decides to store a sign-in that the provider has vouched for.
func (s *State) PutSignIn(in api.SignIn, secret string) (step Step) {
	var others []versioned[string]
	for hash, other := range s.people.signIns {
		if other.value.Person == in.Person {
			others = append(others, versioned[string]{hash, other.revision})
		}
	}
	slices.SortFunc(others, func(a, b versioned[string]) int { return cmp.Compare(a.revision, b.revision) })
	for _, oldest := range others[:min(max(0, len(others)+1-api.MaxSignIns), maxPartOps/2)] {
		step.require(Key{KindSignIn, oldest.value}, oldest.revision)
		step.delete(Key{KindSignIn, oldest.value})
	}
	step.put(Key{KindSignIn, hashSecret(secret)}, encode(in))
	return step
}

// endSignIns returns a transaction that removes some of the sign-ins that match.
func (s *State) endSignIns(match func(hash string, in api.SignIn) bool) (txn Txn) {
	for hash, in := range s.people.signIns {
		if len(txn.Writes) < maxPartOps && match(hash, in.value) {
			txn.require(Key{KindSignIn, hash}, in.revision)
			txn.delete(Key{KindSignIn, hash})
		}
	}
	return txn
}

// EndSignIns decides to end all of a person's sign-ins, or with an id only that one.
func (s *State) EndSignIns(person, id string) Step {
	return Step{Again: true, Txn: s.endSignIns(func(hash string, in api.SignIn) bool { return in.Person == person && (id == "" || id == hash) })}
}

// EndedSignIns returns a transaction that forgets some of the sign-ins whose time is over.
func (s *State) EndedSignIns(now time.Time) Txn {
	return s.endSignIns(func(_ string, in api.SignIn) bool { return now.After(in.Expires) })
}
