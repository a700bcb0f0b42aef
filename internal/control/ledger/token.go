package ledger

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/berth/berth/api"
)

// token is a token as it is stored: with the hash of its secret, not the secret.
type token struct {
	api.Token
	Hash string `json:"hash"`
	// BeforeRanges is set if the cluster had no range when the token was made.
	BeforeRanges bool `json:"beforeRanges,omitzero"`
}

// hashSecret needs no salt or stretching: a secret is 130 random bits.
func hashSecret(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

func (s *State) applyToken(r Record) error {
	t, err := decodeOrZero[token](r)
	if err != nil {
		return err
	}
	delete(s.tokenHash, s.tokens[r.Name].value.Hash)
	delete(s.tokens, r.Name)
	if !r.Deleted {
		s.tokens[r.Name], s.tokenHash[t.Hash] = versioned[token]{t, r.Revision}, r.Name
	}
	if t.awaitsAgent() && t.Created.After(s.recovery.agentsInvited) {
		s.recovery.agentsInvited = t.Created
	}
	return nil
}

// Authenticate returns the token that has this secret.
func (s *State) Authenticate(secret string) (api.Token, bool) {
	hash := hashSecret(secret)
	if name, ok := s.tokenHash[hash]; ok {
		return s.tokens[name].value.Token, true
	}
	return s.personOf(hash)
}

// requireCaller makes a transaction fail if the caller's token or sign-in ends
// first, so that whoever ends it and then its grants overlooks none.
func (s *State) requireCaller(txn *Txn, caller api.Token) error {
	key, revision := Key{KindToken, caller.Name}, s.tokens[caller.Name].revision
	if caller.SignIn != "" {
		key, revision = Key{KindSignIn, caller.SignIn}, s.people.signIns[caller.SignIn].revision
	}
	switch {
	case caller.Created.IsZero(): // it is not stored
	case revision == 0:
		return api.Errorf(api.CodeUnauthenticated, "the token or sign-in of %s has just been ended", caller.Name)
	default:
		txn.require(key, revision)
	}
	return nil
}

// Tokens returns the tokens by name, without secrets.
func (s *State) Tokens() []api.Token {
	list := []api.Token{}
	for _, t := range sortedValues(s.tokens) {
		list = append(list, t.value.Token)
	}
	return list
}

// PutToken decides a request for a valid token, whose Secret is set. Unless
// replace is set, it refuses a name that has another secret.
func (s *State) PutToken(t api.Token, replace bool) Step {
	next := token{Token: t, Hash: hashSecret(t.Secret)}
	have, exists := s.tokens[t.Name]
	if other, taken := s.tokenHash[next.Hash]; taken && other != t.Name {
		return Step{Err: api.Errorf(api.CodeExists, "token %q has that secret; each token needs its own", other).At("secret")}
	}
	if exists && have.value.Hash != next.Hash && !replace {
		return Step{Err: api.Errorf(api.CodeExists, "there is a token %q; choose another name, or revoke it first: berth token revoke %s", t.Name, t.Name)}
	}
	next.Secret, next.Created, next.CreatedBy, next.BeforeRanges = "", have.value.Created, have.value.CreatedBy, have.value.BeforeRanges
	if bytes.Equal(encode(next), encode(have.value)) {
		return Step{}
	}
	next.Created, next.CreatedBy, next.BeforeRanges = t.Created, t.CreatedBy, len(s.ranges) == 0
	var txn Txn
	txn.require(Key{KindToken, t.Name}, have.revision)
	txn.put(Key{KindToken, t.Name}, encode(next))
	return Step{Txn: txn}
}

// RevokeToken decides a request to end a token.
func (s *State) RevokeToken(name string) Step {
	var txn Txn
	if have, exists := s.tokens[name]; exists {
		txn.require(Key{KindToken, name}, have.revision)
		txn.delete(Key{KindToken, name})
	}
	return Step{Txn: txn}
}

// EndedTokens returns a transaction that forgets some of the tokens whose time is over.
func (s *State) EndedTokens(now time.Time) (txn Txn) {
	for name, t := range s.tokens {
		if t.value.Ended(now) && len(txn.Writes) < maxPartOps/2 {
			txn.require(Key{KindToken, name}, t.revision)
			txn.delete(Key{KindToken, name})
		}
	}
	return txn
}

// Token returns the token of a name.
func (s *State) Token(name string) (api.Token, bool) {
	t, ok := s.tokens[name]
	return t.value.Token, ok
}

// Redeem decides a request to use up an invite for a valid host token. An invite
// takes the place of a known node only if it names it, or the caller has its secret.
func (s *State) Redeem(invite, host api.Token) Step {
	node := host.Nodes[0]
	stored, open := s.tokens[invite.Name]
	have, exists := s.tokens[host.Name]
	known := exists || s.registeredNode(node) != nil
	switch {
	case !open || !stored.value.Created.Equal(invite.Created):
		return Step{Err: api.Errorf(api.CodeUnauthenticated, "the invite has been used or revoked")}
	case host.Server && !invite.Server:
		return Step{Err: api.Errorf(api.CodeForbidden, "the invite is for a node, and cannot make a server; ask for: berth invite --as server")}
	case !invite.AllowsNode(node):
		return Step{Err: api.Errorf(api.CodeForbidden, "the invite is for node %s, not %s; give --node %[1]s", invite.Nodes[0], node)}
	case exists && have.value.Role != api.RoleHost:
		return Step{Err: api.Errorf(api.CodeExists, "there is a token %q of role %s; revoke it, or give this host another --node", host.Name, have.value.Role)}
	case known && len(invite.Nodes) == 0 && have.value.Hash != hashSecret(host.Secret):
		return Step{Err: api.Errorf(api.CodeExists, "the cluster has a node %s; give this host another --node, or, to take that node's place, ask for: berth invite --node %[1]s", node)}
	}
	step := s.PutToken(host, true)
	if step.Err == nil {
		step.require(Key{KindToken, invite.Name}, stored.revision)
		step.delete(Key{KindToken, invite.Name})
	}
	return step
}

// SetServer decides to give a host the right to become a server, or to take it back.
func (s *State) SetServer(name string, may bool) Step {
	var txn Txn
	if have, exists := s.tokens[name]; exists && have.value.Server != may {
		have.value.Server = may
		txn.require(Key{KindToken, name}, have.revision)
		txn.put(Key{KindToken, name}, encode(have.value))
	}
	return Step{Txn: txn}
}

// Secret returns a value that all servers share, such as a CA, or nil.
func (s *State) Secret(name string) []byte { return s.secrets[name].value }

// SwapSecret decides to store a secret if its value is old, which is nil for none.
func (s *State) SwapSecret(name string, old, next []byte) Step {
	var txn Txn
	if have := s.secrets[name]; bytes.Equal(have.value, old) {
		txn.require(Key{KindSecret, name}, have.revision)
		txn.put(Key{KindSecret, name}, next)
	}
	return Step{Txn: txn}
}

// awaitsAgent reports whether the token may be one that was made again after
// all data was lost, for an agent that is about to report live claims.
func (t token) awaitsAgent() bool { return t.Role == api.RoleNode && t.BeforeRanges }
