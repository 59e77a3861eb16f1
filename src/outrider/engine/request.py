from outrider.sequence.request import Ending, EngineOutput, EngineRequest, Failure, Listener

__all__ = ["Ending", "EngineOutput", "EngineRequest", "Failure", "Listener"]
