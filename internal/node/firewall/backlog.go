package firewall

import (
	"maps"
	"slices"

	"github.com/berth/berth/api"
)

// Weights of edits, in entries. One entry takes a few microseconds to write.
const (
	LightWeight = 64   // an ordinary claim, which never waits
	SliceWeight = 1024 // the most that one transaction takes
)

// Backlog holds the changes that are too large to write at once. They are
// written a slice at a time, so that no claim keeps another's change waiting.
type Backlog struct {
	// unplanned has the latest state of heavy claims whose edits have not been
	// worked out. One that changes again before its turn costs next to nothing.
	unplanned demandsByClaim
	byClaim   map[string]edits
	// turns has the keys of byClaim, in the order in which they are served.
	turns []string
}

func (b *Backlog) Empty() bool { return len(b.turns)+len(b.unplanned) == 0 }

// changed drops the claims that ask for what they asked for last.
func (b *Backlog) changed(r *Rules, claims demandsByClaim) demandsByClaim {
	maps.DeleteFunc(claims, func(name string, demands []demand) bool {
		last, waiting := b.unplanned[name]
		if !waiting {
			last = r.claims[name]
		}
		return slices.Equal(last, demands)
	})
	return claims
}

// admit takes changes to claims, and returns the edits to write now: whole
// claims, lightest first, up to a weight of limit. It keeps the rest.
func (b *Backlog) admit(r *Rules, claims demandsByClaim, limit int) edits {
	weights := b.enqueue(r.plan(b.setAside(r, claims, limit)))
	now := edits{}
	for _, claim := range slices.SortedFunc(maps.Keys(weights), func(x, y string) int { return weights[x] - weights[y] }) {
		needed, weight := b.neededBy(claim, limit)
		if weight > limit {
			continue
		}
		limit -= weight
		for _, d := range needed {
			b.move(d, now)
		}
	}
	b.tidy()
	return now
}

// setAside keeps the claims that outweigh limit for later, and returns those to
// plan now. Where one of those takes over numbers of a claim that waits, that is all.
func (b *Backlog) setAside(r *Rules, claims demandsByClaim, limit int) demandsByClaim {
	if b.unplanned == nil {
		b.unplanned = demandsByClaim{}
	}
	now := demandsByClaim{}
	var wanted []demand
	for name, demands := range claims {
		delete(b.unplanned, name)
		if outweighs(demands, limit) || outweighs(r.claims[name], limit) {
			b.unplanned[name] = demands
		} else {
			now[name] = demands
			wanted = append(wanted, demands...)
		}
	}
	isWanted := func(d demand) bool { return slices.ContainsFunc(wanted, d.overlaps) }
	for name := range b.unplanned {
		if len(wanted) > 0 && slices.ContainsFunc(r.claims[name], isWanted) {
			maps.Copy(now, b.unplanned)
			clear(b.unplanned)
		}
	}
	return now
}

// enqueue adds edits, and returns their weight by claim.
func (b *Backlog) enqueue(planned edits) map[string]int {
	weights := map[string]int{}
	for d, times := range planned {
		b.editsOf(d.claim).add(d, times)
		weights[d.claim] += d.weight()
	}
	return weights
}

func (b *Backlog) editsOf(claim string) edits {
	if b.byClaim == nil {
		b.byClaim = map[string]edits{}
	}
	if b.byClaim[claim] == nil {
		b.byClaim[claim] = edits{}
		b.turns = append(b.turns, claim)
	}
	return b.byClaim[claim]
}

// neededBy returns a claim's edits, and the withdrawals that must not come
// later: a former holder's translation would get the new one's packets. It
// stops once the weight is past limit.
func (b *Backlog) neededBy(claim string, limit int) (needed []demand, weight int) {
	var added []demand
	for d, times := range b.byClaim[claim] {
		weight += d.weight()
		if weight > limit {
			return nil, weight
		}
		needed = append(needed, d)
		if times > 0 {
			added = append(added, d)
		}
	}
	for other, waiting := range b.byClaim {
		if other == claim || len(added) == 0 {
			continue
		}
		for d, times := range waiting {
			if times < 0 && slices.ContainsFunc(added, d.overlaps) {
				needed = append(needed, d)
				weight += d.weight()
			}
		}
	}
	return needed, weight
}

// stage orders a claim's edits. A port closes before its translations go, and
// opens after they have come, so that it never leads to the host itself.
type stage int

const (
	stageClose stage = iota
	stageUntranslate
	stageTranslate
	stageOpen
)

func stageOf(d demand, times int) stage {
	switch {
	case times < 0 && d.part != partTranslations:
		return stageClose
	case times < 0:
		return stageUntranslate
	case d.part == partTranslations:
		return stageTranslate
	}
	return stageOpen
}

// next returns edits of about the weight limit. Whatever closes goes first,
// then all other withdrawals. Within that, the claims take turns.
func (b *Backlog) next(r *Rules, limit int) edits {
	b.enqueue(r.plan(b.unplanned))
	b.unplanned = nil
	slice := edits{}
	for _, stages := range [][]stage{{stageClose}, {stageUntranslate}, {stageTranslate, stageOpen}} {
		for i, claim := range b.turns {
			for _, s := range stages {
				limit = b.fill(slice, claim, s, limit)
			}
			if limit <= 0 {
				b.turns = slices.Concat(b.turns[i+1:], b.turns[:i+1])
				break
			}
		}
	}
	b.tidy()
	return slice
}

// fill moves a claim's edits of one stage to a slice, and returns the room that is left.
func (b *Backlog) fill(slice edits, claim string, s stage, room int) int {
	for d, times := range b.byClaim[claim] {
		if room <= 0 {
			break
		}
		if stageOf(d, times) == s {
			b.move(d, slice)
			room -= d.weight()
		}
	}
	return room
}

func (b *Backlog) move(d demand, to edits) {
	to.add(d, b.byClaim[d.claim][d])
	delete(b.byClaim[d.claim], d)
}

// tidy forgets the claims that have nothing waiting.
func (b *Backlog) tidy() {
	maps.DeleteFunc(b.byClaim, func(_ string, waiting edits) bool { return len(waiting) == 0 })
	b.turns = slices.DeleteFunc(b.turns, func(claim string) bool { return b.byClaim[claim] == nil })
}

// Take accepts a change of claims. It applies to the rules as much as limit
// allows, and returns that with its weight. Changed is false if no claim asks for anything new.
func (b *Backlog) Take(r *Rules, removed, put []api.Claim, limit int) (change Change, weight int, changed bool) {
	claims := b.changed(r, demandsAfter(removed, put))
	if len(claims) == 0 {
		return Change{}, 0, false
	}
	now := b.admit(r, claims, limit)
	return r.apply(now), now.weight(), true
}

// Slice applies waiting edits of about the weight limit to the rules, and returns what that changes.
func (b *Backlog) Slice(r *Rules, limit int) Change { return r.apply(b.next(r, limit)) }

// Claims returns the claims that have edits waiting.
func (b *Backlog) Claims() []string {
	return slices.AppendSeq(slices.Clone(b.turns), maps.Keys(b.unplanned))
}
