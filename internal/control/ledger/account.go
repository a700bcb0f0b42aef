package ledger

import (
	"cmp"
	"strings"

	"github.com/berth/berth/api"
)

// recordOverhead is about what a claim or a release costs in etcd and in a
// server's memory, beyond its own bytes.
const recordOverhead = 256

// account is what one owner has stored. An owner is the name of a token.
type account struct {
	owner string
	// These are in bytes, with their overhead. Sticky counts the releases that outlast their cooldown.
	// Lost counts those of claims that the cluster did not know.
	claims, releases, sticky, lost int64
}

func (s *State) account(owner string) *account {
	a := s.accounts[owner]
	if a == nil {
		a = &account{owner: strings.Clone(owner)} // it is part of a claim's data
		s.accounts[a.owner] = a
	}
	return a
}

func cost[T string | []byte](data T) int64 { return int64(len(data)) + recordOverhead }

// labelBytes is about how much the labels add to a packed claim.
func labelBytes(labels api.Labels) int64 {
	const framing = 6
	var size int64
	for key, value := range labels {
		size += int64(len(key)+len(value)) + framing
	}
	return size
}

func quotaMiB(caller api.Token) int { return cmp.Or(caller.QuotaMiB, api.DefaultQuotaMiB) }

// checkLostQuota bounds the releases of unknown claims that one token, of any
// role, has stored. Callers choose their uids.
func (s *State) checkLostQuota(caller api.Token) error {
	if used := s.accounts[caller.Name]; used != nil && used.lost >= int64(quotaMiB(caller))<<20 {
		return api.Errorf(api.CodeQuotaExceeded, "token %q has used its quota of %d MiB for releases of claims that this cluster does not know; each is stored for %s in case a node reports the claim, so repeat this later",
			caller.Name, quotaMiB(caller), api.Duration(reportWindow))
	}
	return nil
}

// checkQuota refuses to let a workload token's claims grow past its quota.
//
// Released claims are stored until their cooldown ends. They have an allowance
// of their own, so that a release always makes room for a claim of its size.
func (b *Batch) checkQuota(caller api.Token, growth int64) error {
	if !caller.Has(api.RoleWorkload) || growth <= 0 {
		return nil
	}
	mib := quotaMiB(caller)
	quota := int64(mib) << 20
	used := cmp.Or(b.state.accounts[caller.Name], &account{})
	if used.claims+b.grown[caller.Name]+growth > quota {
		return api.Errorf(api.CodeQuotaExceeded, "token %q has used its quota of %d MiB of claims; release some or shorten their labels, or ask an admin for a token with a larger --quota-mib", caller.Name, mib)
	}
	if used.releases > quota {
		return api.Errorf(api.CodeQuotaExceeded, "token %q has released more than its quota of %d MiB of claims whose numbers are still cooling down; wait for the cooldown, or ask an admin for a token with a larger --quota-mib", caller.Name, mib)
	}
	return nil
}
