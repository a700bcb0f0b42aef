// Package ledger is the life of a claim, pure: it decides changes against a
// [State], and applies the stored records that result. Time and identifiers
// are passed in, and nothing here locks or does I/O.
//
// A decision is only a proposal. It names the records that it relied on as
// conditions, and becomes true when the store commits it and the records come back
// through [State.Apply].
package ledger

import (
	"fmt"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// Format is the version of the stored records. A release reads every format
// up to its own.
const Format = 2

// Kind is a family of records.
type Kind string

// The kinds of record. A claim, a release, a volume and networks are packed; the others are JSON.
const (
	KindAdapter     Kind = "adapters"
	KindBan         Kind = "bans"
	KindGrant       Kind = "grants"
	KindClaim       Kind = "claims"
	KindNodeVersion Kind = "guards" // by node, and one for all; rewritten with each change to its numbers, and never deleted
	KindMeta        Kind = "meta"
	KindNetworks    Kind = "networks" // by source and shard
	KindNode        Kind = "nodes"
	KindPast        Kind = "past" // volumes of the history
	KindRange       Kind = "ranges"
	KindRelease     Kind = "released" // by uid; a claim whose numbers are cooling down
	KindReservation Kind = "reservations"
	KindSecret      Kind = "secrets"
	KindService     Kind = "services"
	KindSetting     Kind = "settings"
	KindSignIn      Kind = "sign-ins" // by the hash of the secret
	KindSource      Kind = "sources"
	KindToken       Kind = "tokens"
)

// Known reports whether the kind is one of Berth's.
func (k Kind) Known() bool {
	switch k {
	case KindAdapter, KindBan, KindGrant, KindClaim, KindNodeVersion, KindMeta, KindNode, KindPast, KindRange, KindRelease, KindReservation, KindSecret, KindService, KindSetting, KindSignIn, KindSource, KindNetworks, KindToken:
		return true
	}
	return false
}

// Key names a record.
type Key struct {
	Kind Kind
	Name string
}

func (k Key) String() string { return string(k.Kind) + "/" + k.Name }

// EpochKey holds the Epoch. Every commit is conditional on it.
func EpochKey() Key { return Key{KindMeta, "epoch"} }

// configKey is rewritten with each change to ranges, policies or reservations.
func configKey() Key { return Key{KindMeta, "config"} }

// Record is a stored value, or with Deleted its removal.
type Record struct {
	Key
	Value   []byte
	Deleted bool
	// Revision is when the record was stored. It is zero in a proposal.
	Revision int64
}

// Condition holds if the record was last written at Revision, or with zero, if it
// does not exist.
type Condition struct {
	Key
	Revision int64
}

// Txn makes its writes only if all its conditions hold.
type Txn struct {
	Conditions []Condition
	Writes     []Record

	// The store reads these from the first transaction of a commit, for all of it.

	// Closes lets the commit use the room that a full disk keeps for such changes.
	Closes bool
	// ID is stored with the commit, so that its sender knows it in a watch.
	ID string
}

func (t *Txn) require(key Key, revision int64) {
	t.Conditions = append(t.Conditions, Condition{key, revision})
}
func (t *Txn) put(key Key, value []byte) { t.Writes = append(t.Writes, Record{Key: key, Value: value}) }
func (t *Txn) delete(key Key)            { t.Writes = append(t.Writes, Record{Key: key, Deleted: true}) }

// Step is one transaction of a change that may need several.
type Step struct {
	Txn
	// Again says to decide once more after Txn has been applied.
	Again bool
	// Alone says that Txn stands only if nothing at all has been committed since the State.
	Alone bool
	// Err is the refusal to give, after Txn has been applied.
	Err error
	// Made and Ended are the claims that Txn brings back and drops, for the log.
	Made, Ended []api.Claim
	// Displaced are reported claims that cannot come back, since others have their numbers.
	Displaced []api.Claim
}

// Epoch identifies one unbroken history of the data.
type Epoch struct {
	ID     string `json:"id"`
	Format int    `json:"format"`
	// Restoring is set while a restore is under way; nobody may serve the data.
	Restoring bool `json:"restoring,omitzero"`
	// From is the backup with which the epoch began, if any.
	From *Origin `json:"from,omitzero"`
	// Began is when that restore ended, and RestoredAt at which revision. Left
	// out, that is the revision of this record.
	Began      time.Time `json:"began,omitzero"`
	RestoredAt int64     `json:"restoredAt,omitzero"`
}

// Origin is the point in another epoch's history at which a backup was taken.
type Origin struct {
	Epoch    string      `json:"epoch"`
	Revision int64       `json:"revision"`
	Time     time.Time   `json:"time"`
	History  api.History `json:"history,omitempty"`
}

// Record returns the epoch as it is stored.
func (e Epoch) Record() Record { return Record{Key: EpochKey(), Value: encode(e)} }

// ParseEpoch reads the epoch record, and refuses a format that is too new.
func ParseEpoch(value []byte) (Epoch, error) {
	var version struct {
		Format int `json:"format"`
	}
	if err := json.Unmarshal(value, &version); err != nil {
		return Epoch{}, fmt.Errorf("record %s is damaged: %w", EpochKey(), err)
	}
	if err := CheckFormat(version.Format); err != nil {
		return Epoch{}, err
	}
	var e Epoch
	return e, json.Unmarshal(value, &e)
}

// FormatError says that data was written by a later release.
type FormatError struct{ Found int }

func (e *FormatError) Error() string {
	return fmt.Sprintf("the data has format %d, and this release of Berth reads up to format %d; nothing was changed; run the release that wrote it, or a later one", e.Found, Format)
}

// CheckFormat refuses a format that this release cannot read.
func CheckFormat(format int) error {
	if format > Format {
		return &FormatError{format}
	}
	return nil
}

// encode returns the JSON of one of this package's own record types. Those
// always encode, once text that is not UTF-8 has been refused at the door.
func encode(v any) []byte {
	data, err := json.Marshal(v, json.Deterministic(true))
	if err != nil {
		panic(fmt.Sprintf("ledger: encoding %T: %v", v, err))
	}
	return data
}

// mayChange enforces that a thing is changed only by its owner or an admin.
func mayChange(caller api.Token, kind, name, owner string) error {
	if caller.Role == api.RoleAdmin || caller.Name == owner {
		return nil
	}
	return anothers(kind, name)
}

func anothers(kind, name string) error {
	return api.Errorf(api.CodeForbidden, "%s %q belongs to another token; only that token or an admin may change it", kind, name)
}
