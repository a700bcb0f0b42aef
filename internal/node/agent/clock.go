package agent

import (
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
)

// serverClock tells the time by the servers' clock, from what they send and the
// time since this host's boot. So the host's own clock has no say in when a
// grant ends. Only now may be called concurrently.
type serverClock struct {
	uptime func() time.Duration
	// atBoot is the servers' time at this host's boot, in Unix nanoseconds.
	atBoot atomic.Int64
	// set is false after a reboot, until a server is heard. The clock then runs on from when it was saved.
	set bool
	// heard is the uptime at the last event.
	heard time.Duration
	// late is how far behind the last fresh ping was, as a negative number, or 0.
	late time.Duration
}

func (c *serverClock) now() time.Time { return time.Unix(0, c.atBoot.Load()).Add(c.uptime()) }

// hear takes the time from an event, and returns how far that has moved the clock ahead.
//
// An event may have waited, as for an agent that was frozen. So it sets the
// clock back only if it is known to be fresh: the start of a watch, or the second
// of two pings that the agent was waiting for. One alone may have been slow.
func (c *serverClock) hear(e api.Event) time.Duration {
	uptime := c.uptime()
	waited := uptime - c.heard
	c.heard = uptime
	if e.Time.IsZero() {
		return 0
	}
	step := e.Time.Sub(c.now())
	if e.Type == api.EventPing && waited > time.Second && waited < api.PingInterval {
		before := c.late
		if c.late = min(step, 0); step < 0 {
			step = max(step, before)
		}
	} else if step < 0 && (e.Type != api.EventSnapshot || c.set) {
		return 0
	}
	if step != 0 {
		c.late = 0
	}
	c.atBoot.Add(int64(step))
	c.set = true
	return step
}

// savedClock is a serverClock in the saved state.
type savedClock struct {
	// Boot identifies the boot for which AtBoot holds. It is empty if the clock was not set.
	Boot   string    `json:"boot,omitempty"`
	AtBoot time.Time `json:"atBoot"`
	Saved  time.Time `json:"saved"`
}

func (c *serverClock) save(boot string) savedClock {
	if !c.set {
		boot = ""
	}
	return savedClock{Boot: boot, AtBoot: time.Unix(0, c.atBoot.Load()).UTC(), Saved: c.now().UTC()}
}

func (c *serverClock) restore(saved savedClock, boot string) {
	c.set = saved.Boot == boot && boot != ""
	if c.set {
		c.atBoot.Store(saved.AtBoot.UnixNano())
	} else if !saved.Saved.IsZero() {
		c.atBoot.Store(saved.Saved.Add(-c.uptime()).UnixNano())
	}
}
