package nft

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/dockerd"
	"github.com/berth/berth/internal/wait"
)

// This file keeps the two sets that describe docker.service. They come of the host alone,
// so any process may write them: an agent does, and so does Docker's unit as it starts.

const (
	setDockerCgroup = "docker_cgroup"
	setDockerOwn    = "docker_own"
)

// dockerElements returns the elements of both sets.
func dockerElements(s dockerd.Service) map[string][]nftables.SetElement {
	sets := map[string][]nftables.SetElement{setDockerCgroup: nil, setDockerOwn: nil}
	if s.Cgroup == 0 {
		return sets
	}
	sets[setDockerCgroup] = []nftables.SetElement{{Key: binary.NativeEndian.AppendUint64(nil, s.Cgroup)}}
	// Swarm begins to listen at a command, and not only as Docker starts.
	manager, tunnel, gossip := api.Span{First: 2377, Last: 2377}, api.Span{First: 4789, Last: 4789}, api.Span{First: 7946, Last: 7946}
	for protocol, spans := range map[api.Protocol]api.Spans{
		api.TCP: append(api.Spans{manager, gossip}, s.Own.TCP...),
		api.UDP: append(api.Spans{tunnel, gossip}, s.Own.UDP...),
	} {
		for _, span := range api.MergeSpans(spans...) {
			for port := span.First; port <= span.Last; port++ {
				key := append(protocolBytes(protocol), portBytes(uint16(port))...)
				sets[setDockerOwn] = append(sets[setDockerOwn], nftables.SetElement{Key: key})
			}
		}
	}
	return sets
}

func (tx *transaction) setDocker(s dockerd.Service) {
	for name, els := range dockerElements(s) {
		tx.flushSet(name)
		tx.add(name, els)
	}
}

// fillDockerSets fills the sets if a difference adds them.
func (k *Kernel) fillDockerSets(tx *transaction, d difference) {
	if slices.ContainsFunc(d.added.sets, func(s set) bool { return s.Name == setDockerCgroup }) {
		service, _ := k.docker.Look() // the watch tells of a failure that lasts
		tx.setDocker(service)
	}
}

// followDocker brings the sets up to date, and reports whether the table has them.
func (l *link) followDocker(look func() (dockerd.Service, error)) (follows bool, err error) {
	have := map[string][]nftables.SetElement{}
	for _, name := range []string{setDockerCgroup, setDockerOwn} {
		if have[name], err = l.elements(name); err != nil {
			_, err = l.installed() // which fails for any other cause than a missing set
			return false, err
		}
	}
	service, err := look()
	if err != nil {
		return true, err
	}
	byKey := func(a, b nftables.SetElement) int { return bytes.Compare(a.Key, b.Key) }
	for name, want := range dockerElements(service) {
		slices.SortFunc(want, byKey)
		slices.SortFunc(have[name], byKey)
		if slices.CompareFunc(want, have[name], byKey) != 0 {
			return true, l.transact(func(tx *transaction) { tx.setDocker(service) })
		}
	}
	return true, nil
}

// FollowDocker tells the rules in force what look finds, and reports whether
// they have a use for that. It needs no agent, and one that runs lets it stand.
func FollowDocker(look func() (dockerd.Service, error)) (bool, error) {
	l, err := dial()
	if err != nil {
		return false, err
	}
	defer l.close()
	return l.followDocker(look)
}

func (k *Kernel) startDockerWatch() (stop func(), err error) {
	return background(func(ctx context.Context) {
		for failures := 0; wait.For(ctx, time.Second); {
			k.reading.Lock()
			_, err := k.reader.followDocker(k.docker.Look)
			k.reading.Unlock()
			if failures++; err == nil {
				failures = 0
			} else if failures == 2 { // one comes of a stop of Docker, or a new table, in mid-look
				k.log.Warn("cannot follow docker.service; trying again", "error", err)
			}
		}
	}), nil
}

// dockerGap says why the range of other ports cannot tell Docker's sockets, or is empty. The caller holds k.mu.
func (k *Kernel) dockerGap() string {
	switch {
	case k.rules.Other() == nil:
		return ""
	case k.lacks[featureSocket]:
		return featureSocket.lacked()
	case k.lacks[featureReset]:
		return featureReset.lacked()
	}
	return k.docker.Gap()
}
