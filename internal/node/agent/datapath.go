package agent

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/internal/wait"
)

// dataPathInterval is how often the agent looks for programs that get packets ahead of its rules.
const dataPathInterval = 3 * time.Second

func (a *agent) watchDataPath(ctx context.Context) {
	for a.inspect != nil && wait.For(ctx, dataPathInterval) {
		a.checkDataPath()
	}
}

func (a *agent) checkDataPath() {
	if a.inspect == nil {
		return
	}
	found := a.inspect()
	a.mu.Lock()
	defer a.mu.Unlock()
	if found != a.dataPath {
		a.dataPath = found
		wait.Wake(a.beat)
	}
	var err error
	if text := found.Bypass + found.Doubt; text != "" {
		err = errors.New(text)
	}
	a.warn("packets may go round the firewall", err)
}
