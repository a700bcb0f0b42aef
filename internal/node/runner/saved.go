package runner

import (
	"fmt"
	"os"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/node/proc"
)

// savedMember is a member of a group, as another release of Berth may read it.
type savedMember struct {
	Spec savedSpec `json:"spec"`
	// Avoid has the numbers that a new claim is to keep clear of.
	Avoid api.Spans `json:"avoid,omitzero"`
	Node  api.Node  `json:"node"`
	// Claim is nil if it holds none.
	Claim *api.Claim `json:"claim,omitzero"`
}

type savedSpec struct {
	Claim   api.Claim         `json:"claim"`
	Command []string          `json:"command"`
	Env     map[string]string `json:"env,omitempty"`
	Dir     string            `json:"dir,omitempty"`
	Checks  []savedCheck      `json:"checks,omitempty"`
	User    *savedUser        `json:"user,omitzero"`
}

type savedCheck struct {
	Type     config.CheckType `json:"type"`
	Port     string           `json:"port"`
	Path     string           `json:"path,omitempty"`
	Interval time.Duration    `json:"interval"`
	Timeout  time.Duration    `json:"timeout"`
}

type savedUser struct {
	Name   string   `json:"name"`
	Home   string   `json:"home"`
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups"`
	// Found is false for a user that has only a name.
	Found bool `json:"found"`
}

func saveSpec(spec Spec) savedSpec {
	s := savedSpec{Claim: spec.Claim, Command: spec.Command, Env: spec.Env, Dir: spec.Dir}
	for _, c := range spec.Checks {
		s.Checks = append(s.Checks, savedCheck(c))
	}
	if u := spec.User; u != nil {
		s.User = &savedUser{u.Name, u.Home, u.UID, u.GID, u.Groups, u.Err == nil}
	}
	return s
}

func (s savedSpec) spec() Spec {
	spec := Spec{Claim: s.Claim, Command: s.Command, Env: s.Env, Dir: s.Dir}
	for _, c := range s.Checks {
		spec.Checks = append(spec.Checks, config.Check(c))
	}
	if u := s.User; u != nil {
		spec.User = &User{Name: u.Name, Home: u.Home, UID: u.UID, GID: u.GID, Groups: u.Groups}
		if !u.Found {
			spec.User.Err = fmt.Errorf("this host has no user %q", u.Name)
		}
	}
	return spec
}

// restore makes a member of a saved one. Its claim passes to this process.
func (g *Group) restore(spec Spec, s savedMember) *instance {
	in := &instance{Spec: spec, asked: spec.Claim, log: g.Log.With("claim", spec.Claim.Name), node: s.Node}
	if request, err := spec.request(); err == nil { // else the servers say what is wrong with it, if it is ever made again
		in.Claim = request
	}
	in.Claim.Avoid = s.Avoid
	if s.Claim != nil {
		in.granted = *s.Claim
		if self, err := proc.Identify(os.Getpid()); err == nil { // else it stays the last process's, and is spared
			in.granted.Process = &self
		}
		in.lease = g.keep(in, true)
	}
	g.used, g.members[spec.Claim.Name] = true, &member{spec: spec, in: in}
	g.lines.fit(spec.Claim.Name)
	return in
}
